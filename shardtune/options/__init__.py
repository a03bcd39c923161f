"""Every option, parsed once and then frozen."""
