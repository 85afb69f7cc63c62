def of(results):
    pass
