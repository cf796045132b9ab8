#include "command.h"

int main(int argc, char** argv) { return meshfuse::command::run_command(argc, argv); }
