"""Lazy configs, installed as `d2ext_configs`. Load one with `d2ext.config.get_config`."""
