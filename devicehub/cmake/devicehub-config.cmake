# find_package(devicehub) gives devicehub::plugin: the headers of the C ABI, and nothing to link.
if(NOT TARGET devicehub::plugin)
  get_filename_component(_devicehub_include "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
  add_library(devicehub::plugin INTERFACE IMPORTED)
  target_include_directories(devicehub::plugin INTERFACE "${_devicehub_include}")
  unset(_devicehub_include)
endif()
