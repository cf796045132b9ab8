foreach(part core narrow_floats math fast_math reductions random)
  meshfuse_embed(meshfuse_codegen prelude_${part} ${CMAKE_CURRENT_LIST_DIR}/prelude/${part}.cuh)
endforeach()
