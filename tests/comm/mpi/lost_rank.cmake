# Runs COMMAND, a job of lost_rank_test, with a TMPDIR of its own under FOLDER. Passes if every rank does, and
# if meshfuse has left nothing there or in /dev/shm.
file(REMOVE_RECURSE ${FOLDER})
file(MAKE_DIRECTORY ${FOLDER}/tmp ${FOLDER}/mpi)
set(ENV{TMPDIR} ${FOLDER}/tmp)
# A killed rank does leave Open MPI's files, so those go elsewhere.
foreach(setting orte_tmpdir_base btl_vader_backing_directory)
  set(ENV{OMPI_MCA_${setting}} ${FOLDER}/mpi)
endforeach()
set(ENV{OMPI_MCA_orte_enable_recovery} 1)  # or mpirun would end the survivors

execute_process(COMMAND ${COMMAND} OUTPUT_VARIABLE output ERROR_VARIABLE output TIMEOUT 240)
string(REGEX MATCHALL "a survivor has passed" survivors "${output}")
list(LENGTH survivors count)
if(NOT count EQUAL 3 OR NOT output MATCHES "the faulty rank has passed")
  message(FATAL_ERROR "not every rank has passed:\n${output}")
endif()

file(GLOB left ${FOLDER}/tmp/* /dev/shm/*meshfuse*)
list(FILTER left EXCLUDE REGEX "/nccl-[^/]*$")  # the stand-in for NCCL sends its messages as files
if(left)
  message(FATAL_ERROR "the job has left ${left}")
endif()
file(REMOVE_RECURSE ${FOLDER})
