"""All that we know of other libraries, one adapter for each. Each library stays optional."""
