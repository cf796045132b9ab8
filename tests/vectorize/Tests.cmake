# These two enumerate millions of addresses.
set_source_files_properties(vectorize/layout_chain.cpp vectorize/width_property_test.cpp PROPERTIES COMPILE_OPTIONS -O1)
