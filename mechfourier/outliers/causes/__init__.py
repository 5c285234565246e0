"""What the outlier dimensions go with: token frequency, attention, position and geometry."""
