"""One file per architecture, wiring layers together."""
