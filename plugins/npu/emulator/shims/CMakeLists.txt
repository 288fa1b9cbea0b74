# What Ascend software needs beyond CANN's C interface. `devicehub emulate` puts it on PYTHONPATH.
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.py)
foreach(module ${modules})
  configure_file(${module} "${NPU_PACKAGE}/emulated_cann/python/${module}" COPYONLY)
endforeach()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
add_library(host_kernels SHARED host_kernels.cpp)
target_link_libraries(host_kernels PRIVATE ascendcl Python::Module)
# Python's functions come from the process that loads the library.
target_link_options(host_kernels PRIVATE LINKER:-z,undefs)
