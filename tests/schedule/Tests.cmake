# These two enumerate millions of addresses.
set_source_files_properties(schedule/layout_chain.cpp schedule/width_property_test.cpp PROPERTIES COMPILE_OPTIONS -O1)
