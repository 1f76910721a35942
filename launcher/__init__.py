"""netcarve, installed: the scripts, their recipes and `netcarve.lib`."""
