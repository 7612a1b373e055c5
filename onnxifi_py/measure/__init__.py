"""Check and time a partitioned model."""
