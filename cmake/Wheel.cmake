# What a wheel carries beyond an ordinary installation.

get_target_property(type hwy::hwy TYPE)
if(type STREQUAL SHARED_LIBRARY)
  # As one file, since a wheel can hold no link.
  install(CODE "
    file(REAL_PATH \"$<TARGET_FILE:hwy::hwy>\" library)
    file(INSTALL \${library} DESTINATION \${CMAKE_INSTALL_PREFIX}/lib
         RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>)")
endif()

if(TARGET kerf_cuda)
  # Where NVIDIA's own wheels put cuBLASLt and NCCL.
  set_property(TARGET kerf_cuda APPEND PROPERTY INSTALL_RPATH
               $ORIGIN/../../../nvidia/cu13/lib $ORIGIN/../../../nvidia/nccl/lib)
endif()

foreach(package libcli11-dev libflatbuffers-dev libhwy-dev libmlir-22-dev libxxhash-dev libzstd-dev
                nlohmann-json3-dev zlib1g-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION licenses RENAME ${package} OPTIONAL)
endforeach()
