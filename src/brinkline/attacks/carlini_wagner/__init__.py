"""The L2, L0 and Linf attacks of Carlini and Wagner (2017): minimise a distance plus c times f."""
