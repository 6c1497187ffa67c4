"""Networks for building and edge segmentation."""
