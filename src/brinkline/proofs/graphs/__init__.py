"""What a model computes, as linear maps and activations, and the forms that walk through it."""
