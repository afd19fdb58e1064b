"""Event classes, one module for each area. Users import them from `seawall.events`."""
