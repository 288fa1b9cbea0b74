# What Ascend software needs beyond CANN's C interface. `devicehub emulate` puts it on PYTHONPATH.
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.py)
foreach(module ${modules})
  configure_file(${module} "${NPU_PACKAGE}/emulated_cann/python/${module}" COPYONLY)
endforeach()

add_library(host_kernels SHARED host_kernels.cpp)
target_link_libraries(host_kernels PRIVATE ascendcl)
