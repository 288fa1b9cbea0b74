cmake_minimum_required(VERSION 3.18)
project(devicehub_mydevice LANGUAGES C)

if(NOT devicehub_DIR)
  # pip's build isolation hides installed packages through PYTHONPATH, which -E ignores.
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -E -c "import devicehub; print(devicehub.get_cmake_dir())"
    OUTPUT_VARIABLE devicehub_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT devicehub_DIR)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no devicehub: install it, or pass --no-build-isolation.")
  endif()
endif()
find_package(devicehub REQUIRED CONFIG)

add_library(plugin MODULE csrc/device.c csrc/kernels.c)
target_link_libraries(plugin PRIVATE devicehub::plugin)
set_target_properties(plugin PROPERTIES OUTPUT_NAME mydevice C_STANDARD 11)
install(TARGETS plugin DESTINATION devicehub_mydevice)
