"""The dashboard in a real browser. This is a package so that its tests share their fixtures."""
