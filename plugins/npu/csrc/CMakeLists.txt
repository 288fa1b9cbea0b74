file(GLOB sources CONFIGURE_DEPENDS *.cpp collectives/*.cpp kernels/*.cpp)
add_library(devicehub_npu MODULE ${sources})
target_include_directories(devicehub_npu PRIVATE .)
target_link_libraries(devicehub_npu PRIVATE devicehub_abi ${CMAKE_DL_LIBS})
target_link_options(devicehub_npu PRIVATE -Wl,--no-undefined)
set_target_properties(devicehub_npu PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${NPU_PACKAGE}")

# Planning a new shape crosses these files at every argument, so they compile as one.
set_source_files_properties(kernel.cpp plan.cpp program.cpp tensor.cpp PROPERTIES UNITY_GROUP planning)
set_target_properties(devicehub_npu PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(devicehub_npu PRIVATE -fno-plt)
