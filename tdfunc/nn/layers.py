def adapt(twins): pass
