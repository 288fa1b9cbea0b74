from devicehub_shims import lacking_names

__getattr__ = lacking_names(__name__)
