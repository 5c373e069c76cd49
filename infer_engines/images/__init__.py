"""From the images that a request names to the ids and pixel inputs that a model takes."""
