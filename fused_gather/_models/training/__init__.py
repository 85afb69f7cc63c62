"""What any trainer needs for a split model: its replicas, their average, and checkpoints."""
