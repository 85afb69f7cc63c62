def is_known(name, why):
    return False
