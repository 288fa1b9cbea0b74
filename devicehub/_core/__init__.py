"""The core's internals: activating a plugin, and counting the routes that its calls take."""
