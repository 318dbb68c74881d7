"""All that happens before weights load: checks, the choice of engine, and the memory plan."""
