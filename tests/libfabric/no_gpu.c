/* NIXL's libfabric plug-in is linked to CUDA. These let it load, and say that there is no GPU. */
enum { NO_DEVICE = 100 };

int cuCtxSetCurrent(void) { return NO_DEVICE; }
int cuDeviceGetPCIBusId(void) { return NO_DEVICE; }
int cuPointerGetAttributes(void) { return NO_DEVICE; }
int cudaSetDevice(void) { return NO_DEVICE; }
const char *cudaGetErrorString(void) { return "there is no GPU"; }
