"""The checks inside the user's own trainer. Nothing here needs more than torch and NumPy, or talks to other ranks."""
