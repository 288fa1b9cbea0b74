# The emulator, laid out as a CANN installation. Only the operators need torch.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${NPU_PACKAGE}/emulated_cann/lib64")
set(CMAKE_INSTALL_RPATH "$ORIGIN" "$ORIGIN/../../../torch/lib")
if(EXISTS "${NPU_PACKAGE}/../emulator")
  # Built in the source tree, where torch is not the package next door.
  file(RELATIVE_PATH to_torch "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}" "${TORCH_ROOT}/lib")
  list(APPEND CMAKE_INSTALL_RPATH "$ORIGIN/${to_torch}")
endif()
include_directories(.)
add_link_options(LINKER:--no-as-needed LINKER:-Bsymbolic-functions LINKER:--no-undefined)

# These two also export what the libraries above them are built on.
file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
file(GLOB nnopbase_sources CONFIGURE_DEPENDS nnopbase/*.cpp)
add_library(ascendcl SHARED ${runtime_sources})
add_library(nnopbase SHARED ${nnopbase_sources})
target_link_libraries(nnopbase PUBLIC ascendcl)
foreach(library ascendcl nnopbase)
  set_target_properties(${library} PROPERTIES CXX_VISIBILITY_PRESET default)
  target_compile_options(${library} PRIVATE -fno-semantic-interposition)
endforeach()

# The operators only hand their arguments to ATen, so optimising them would just slow the build.
file(GLOB operator_sources CONFIGURE_DEPENDS opapi/*.cpp opapi/operators/*.cpp)
add_library(opapi SHARED ${operator_sources})
target_compile_options(opapi PRIVATE -Og)
set_source_files_properties(opapi/transpose.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(opapi PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 9)
target_link_libraries(opapi PUBLIC nnopbase PRIVATE torch_cpu_library)

add_library(acl_op_compiler SHARED legacy.cpp)
target_link_libraries(acl_op_compiler PRIVATE opapi)

foreach(library acl_rt acl_tdt_channel ge_runner graph)
  add_library(${library} SHARED empty.cpp)
  target_link_libraries(${library} PRIVATE ascendcl)
endforeach()

add_subdirectory(hccl)
add_subdirectory(installation)
add_subdirectory(shims)
