"""Data set listing, the training cache, and the loader that keeps data on the device."""
