# Passes if COMMAND exits with an error, in time, and prints something that matches PATTERN.
execute_process(COMMAND ${COMMAND} RESULT_VARIABLE result OUTPUT_VARIABLE output ERROR_VARIABLE output TIMEOUT 60)
if(NOT result MATCHES "^[1-9]" OR NOT output MATCHES "${PATTERN}")
  message(FATAL_ERROR "expected a failure that matches '${PATTERN}'; got '${result}':\n${output}")
endif()
