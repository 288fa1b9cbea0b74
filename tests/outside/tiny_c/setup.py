from setuptools import Extension, setup

import devicehub

setup(
    py_modules=["tiny_c"],
    ext_modules=[Extension("tiny_c_tables", ["tables.c"], include_dirs=[devicehub.get_include()])],
)
