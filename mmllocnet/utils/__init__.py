"""Files, images and caches: what every other layer builds on."""
