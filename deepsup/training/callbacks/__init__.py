"""The callbacks, and the module's own bookkeeping."""
