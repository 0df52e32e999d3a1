"""From settings to a loaded engine: device, memory budget and weights."""
