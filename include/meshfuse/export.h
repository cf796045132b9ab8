#pragma once

/// Marks what the shared library exports; everything else is hidden.
#define MESHFUSE_API __attribute__((visibility("default")))
