# What programs look for in an installation, besides its libraries.
set(root "${NPU_PACKAGE}/emulated_cann")

add_executable(npu-smi npu_smi.cpp)
target_link_libraries(npu-smi PRIVATE ascendcl)
set_target_properties(npu-smi PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${root}/bin" INSTALL_RPATH "$ORIGIN/../lib64")

# Each release has an ASCEND_HOME_PATH of its own, so that nothing is written at run time.
foreach(release 8.5 9.0 9.1)
  # torch_npu refuses to start without the first three folders.
  foreach(package compiler opp runtime share/info/runtime)
    file(CONFIGURE OUTPUT "${root}/${release}/${package}/version.info" CONTENT "Version=${release}.0\n")
  endforeach()
  file(CONFIGURE OUTPUT "${root}/${release}/${CMAKE_SYSTEM_PROCESSOR}-linux/ascend_toolkit_install.info"
       CONTENT "package_name=devicehub-emulator\nversion=${release}.0\narch=${CMAKE_SYSTEM_PROCESSOR}\nos=linux\n")
endforeach()
