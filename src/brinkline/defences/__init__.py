"""Defences as ordinary modules."""

from brinkline.defences.bit_depth import BitDepth
from brinkline.defences.defense_gan import DefenseGAN
from brinkline.defences.jpeg import JPEG
from brinkline.defences.lid import LIDDetector
from brinkline.defences.pixel_cnn import PixelCNN, train_pixel_cnn
from brinkline.defences.pixel_defend import PixelDefend
from brinkline.defences.pruning import ActivationPruning, prune_activations
from brinkline.defences.quilting import Quilting
from brinkline.defences.reduction import PCA, MedianFilter
from brinkline.defences.resampling import CropRescale, RandomCrop, ResizePad
from brinkline.defences.specialists import Specialists
from brinkline.defences.thermometer import Thermometer
from brinkline.defences.total_variation import TotalVariation
from brinkline.defences.wgan import Generator, train_wgan

__all__ = [
    "JPEG",
    "PCA",
    "ActivationPruning",
    "BitDepth",
    "CropRescale",
    "DefenseGAN",
    "Generator",
    "LIDDetector",
    "MedianFilter",
    "PixelCNN",
    "PixelDefend",
    "Quilting",
    "RandomCrop",
    "ResizePad",
    "Specialists",
    "Thermometer",
    "TotalVariation",
    "prune_activations",
    "train_pixel_cnn",
    "train_wgan",
]
