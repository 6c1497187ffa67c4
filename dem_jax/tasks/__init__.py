"""The two tasks, `terrain` and `buildings`."""
