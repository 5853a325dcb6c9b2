"""The encoders of images and sound, and the projectors that join them to a decoder."""
