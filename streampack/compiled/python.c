#include "python.h"

EXPORTED Python python;
