"""The published methods and the components that they share."""
