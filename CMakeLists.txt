cmake_minimum_required(VERSION 3.22)
project(devicehub LANGUAGES CXX)

# setup.py passes all of these. find_package(Torch) is avoided: on CUDA wheels it wants a toolkit.
set(TORCH_ROOT "" CACHE PATH "The torch package to build against")
set(CORE_PACKAGE "" CACHE PATH "Where the package devicehub is assembled")
set(NPU_PACKAGE "" CACHE PATH "Where the package devicehub_npu is assembled")
set(DEVICEHUB_EMULATOR ON CACHE STRING "Whether to build the CANN emulator: ON, OFF or ONLY")
option(DEVICEHUB_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The libraries are packaged straight from the build, so they must hold no path of this machine.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${DEVICEHUB_WERROR}>:-Werror>)

add_library(devicehub_abi INTERFACE)
target_include_directories(devicehub_abi INTERFACE devicehub/include)

add_library(torch_cpu_library INTERFACE)
target_include_directories(torch_cpu_library SYSTEM INTERFACE "${TORCH_ROOT}/include")
if(NOT EXISTS "${TORCH_ROOT}/include/ATen")
  # conda-forge keeps the headers in the environment's own folder, above lib/python*/site-packages.
  set(headers "${TORCH_ROOT}/../../../../include")
  target_include_directories(torch_cpu_library SYSTEM INTERFACE "${headers}" "${headers}/torch/csrc/api/include")
endif()
target_link_directories(torch_cpu_library INTERFACE "${TORCH_ROOT}/lib")
target_link_libraries(torch_cpu_library INTERFACE c10 torch_cpu)

if(NOT DEVICEHUB_EMULATOR STREQUAL "ONLY")
  add_subdirectory(devicehub/csrc)
  add_subdirectory(plugins/npu/csrc)
endif()
if(DEVICEHUB_EMULATOR)
  add_subdirectory(plugins/npu/emulator)
endif()
