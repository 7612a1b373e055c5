"""The plugin contract, and finding plugins."""
