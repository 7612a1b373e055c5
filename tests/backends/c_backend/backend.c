/* An ONNXIFI library that really computes, finishes on another thread, and holds its caller to the
 * rules: tags, fences, one calling thread for each backend, and a release for every handle. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "graph.h"

atomic_int live_handles, finished_runs;
int run_status; /* what onnxRunGraph returns in place of running */

typedef struct { pthread_t thread; } Backend;
typedef struct { atomic_int signalled; } Event;
typedef struct { Graph *graph; Backend *backend; } Handle;
typedef struct { Graph *graph; Event *before, *after; } Run;

#define ON_ITS_THREAD(backend) \
  if (!pthread_equal(((Backend *)(backend))->thread, pthread_self())) return ONNXIFI_STATUS_INVALID_STATE

static void *acquire(size_t size) { return live_handles++, calloc(1, size); }
static onnxStatus release(void *handle) { return live_handles--, free(handle), ONNXIFI_STATUS_SUCCESS; }

__attribute__((destructor)) static void report_leaks(void) {
  if (live_handles) fprintf(stderr, "%d handles were never released\n", live_handles);
}

onnxStatus onnxGetBackendIDs(onnxBackendID *ids, size_t *number) {
  int fits = ids && *number >= 2;
  *number = 2;
  for (int i = 0; fits && i < 2; i++) *(int *)(ids[i] = acquire(sizeof(int))) = i;
  return fits ? ONNXIFI_STATUS_SUCCESS : ONNXIFI_STATUS_FALLBACK;
}

onnxStatus onnxReleaseBackendID(onnxBackendID id) { return release(id); }

onnxStatus onnxGetBackendInfo(onnxBackendID id, onnxBackendInfo kind, void *value, size_t *size) {
  const char *text = NULL;
  uint64_t number = 0;
  switch (kind) {
    case ONNXIFI_BACKEND_NAME: text = *(int *)id ? "Spare loops" : "Plain loops"; break;
    case ONNXIFI_BACKEND_VENDOR: text = "onnxifi-py"; break;
    case ONNXIFI_BACKEND_VERSION: text = "1.0"; break;
    case ONNXIFI_BACKEND_EXTENSIONS: text = ""; break;
    case ONNXIFI_BACKEND_DEVICE: text = "this processor"; break;
    case ONNXIFI_BACKEND_ONNX_IR_VERSION: text = "3 4 5 6 7 8 9"; break;
    case ONNXIFI_BACKEND_OPSET_VERSION: text = "ai.onnx:20"; break;
    case ONNXIFI_BACKEND_ONNXIFI_VERSION: number = 1ull << 32; break;
    case ONNXIFI_BACKEND_DEVICE_TYPE: number = ONNXIFI_DEVICE_TYPE_CPU; break;
    case ONNXIFI_BACKEND_MEMORY_SIZE: number = 1 << 30; break;
    case ONNXIFI_BACKEND_CAPABILITIES: break;
    default: return ONNXIFI_STATUS_UNSUPPORTED_ATTRIBUTE;
  }
  size_t room = *size;
  *size = text ? strlen(text) + 1 : sizeof number;
  if (!value || room < *size) return ONNXIFI_STATUS_FALLBACK;
  memcpy(value, text ? (const void *)text : &number, *size);
  return ONNXIFI_STATUS_SUCCESS;
}

onnxStatus onnxGetBackendCompatibility(onnxBackendID id, size_t size, const void *model) {
  Graph *graph = calloc(1, sizeof *graph);
  onnxStatus status = read_model(graph, model, size);
  free_graph(graph);
  return status;
}

onnxStatus onnxInitBackend(onnxBackendID id, const uint64_t *properties, onnxBackend *backend) {
  ((Backend *)(*backend = acquire(sizeof(Backend))))->thread = pthread_self();
  return ONNXIFI_STATUS_SUCCESS;
}

onnxStatus onnxReleaseBackend(onnxBackend backend) {
  ON_ITS_THREAD(backend);
  return release(backend);
}

onnxStatus onnxInitEvent(onnxBackend backend, onnxEvent *event) {
  ON_ITS_THREAD(backend);
  *event = acquire(sizeof(Event));
  return ONNXIFI_STATUS_SUCCESS;
}

onnxStatus onnxSignalEvent(onnxEvent event) {
  return atomic_exchange(&((Event *)event)->signalled, 1) ? ONNXIFI_STATUS_INVALID_STATE : ONNXIFI_STATUS_SUCCESS;
}

onnxStatus onnxWaitEvent(onnxEvent event) {
  while (!((Event *)event)->signalled) usleep(20);
  return ONNXIFI_STATUS_SUCCESS;
}

onnxStatus onnxReleaseEvent(onnxEvent event) { return release(event); }

/* As NVIDIA's library does: keep the caller's descriptors and weights, and run in the caller's thread. */
int borrows_and_blocks;
static const onnxTensorDescriptorV1 *kept_weights, *kept_inputs;

static onnxStatus bind(Graph *graph, uint32_t number, const onnxTensorDescriptorV1 *tensors, int copy) {
  for (const onnxTensorDescriptorV1 *t = tensors; number--; t++) {
    if (t->tag != ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1 || t->memoryType != ONNXIFI_MEMORY_TYPE_CPU)
      return ONNXIFI_STATUS_UNSUPPORTED_TAG;
    Value *v = named(graph, (Span){(const uint8_t *)t->name, (const uint8_t *)t->name + strlen(t->name)});
    if (!v->is_port) return ONNXIFI_STATUS_UNIDENTIFIED_NAME;
    if (t->dataType != (uint64_t)v->type) return ONNXIFI_STATUS_UNSUPPORTED_DATATYPE;
    if (t->dimensions != (uint32_t)v->rank || (v->rank && memcmp(t->shape, v->dims, 8 * v->rank)))
      return ONNXIFI_STATUS_MISMATCHING_SHAPE;
    v->owned = copy;
    v->data = copy ? memcpy(malloc(4 * count(v) + 1), (void *)t->buffer, 4 * count(v)) : (float *)t->buffer;
  }
  return ONNXIFI_STATUS_SUCCESS;
}

onnxStatus onnxInitGraph(onnxBackend backend, const uint64_t *properties, size_t size, const void *model,
                         uint32_t number, const onnxTensorDescriptorV1 *weights, onnxGraph *result) {
  ON_ITS_THREAD(backend);
  Graph *graph = calloc(1, sizeof *graph);
  onnxStatus status = read_model(graph, model, size);
  if (status || (status = bind(graph, number, weights, !borrows_and_blocks))) return free_graph(graph), status;
  kept_weights = weights;
  for (Value *v = graph->values; v < graph->values + graph->value_count; v++)
    if (!v->is_port) v->owned = 1, v->data = malloc(4 * count(v) + 1);
  *(Handle *)(*result = acquire(sizeof(Handle))) = (Handle){graph, backend};
  return ONNXIFI_STATUS_SUCCESS;
}

onnxStatus onnxSetGraphIO(onnxGraph graph, uint32_t input_count, const onnxTensorDescriptorV1 *inputs,
                          uint32_t output_count, const onnxTensorDescriptorV1 *outputs) {
  Handle *handle = graph;
  ON_ITS_THREAD(handle->backend);
  kept_inputs = inputs;
  onnxStatus status = bind(handle->graph, input_count, inputs, 0);
  return status ? status : bind(handle->graph, output_count, outputs, 0);
}

static void *work(void *argument) {
  Run run = *(Run *)argument;
  free(argument);
  onnxWaitEvent(run.before);
  usleep(500); /* so that a caller who does not wait reads nothing */
  for (int i = 0; i < run.graph->node_count; i++) compute(&run.graph->nodes[i]);
  finished_runs++;
  onnxSignalEvent(run.after);
  return NULL;
}

onnxStatus onnxRunGraph(onnxGraph graph, const onnxMemoryFenceV1 *before, onnxMemoryFenceV1 *after) {
  Handle *handle = graph;
  ON_ITS_THREAD(handle->backend);
  if (before->tag != ONNXIFI_TAG_MEMORY_FENCE_V1 || after->tag != ONNXIFI_TAG_MEMORY_FENCE_V1 ||
      before->type != ONNXIFI_SYNCHRONIZATION_EVENT || after->type != ONNXIFI_SYNCHRONIZATION_EVENT)
    return ONNXIFI_STATUS_UNSUPPORTED_TAG;
  if (run_status) return run_status;
  if (borrows_and_blocks && (bind(handle->graph, 1, kept_weights, 0) || bind(handle->graph, 1, kept_inputs, 0)))
    return ONNXIFI_STATUS_UNSUPPORTED_TAG;
  Run *run = malloc(sizeof *run);
  *run = (Run){handle->graph, before->event, after->event = acquire(sizeof(Event))};
  if (borrows_and_blocks) return work(run), ONNXIFI_STATUS_SUCCESS;
  pthread_t thread;
  pthread_create(&thread, NULL, work, run);
  pthread_detach(thread);
  return ONNXIFI_STATUS_SUCCESS;
}

onnxStatus onnxReleaseGraph(onnxGraph graph) {
  ON_ITS_THREAD(((Handle *)graph)->backend);
  free_graph(((Handle *)graph)->graph);
  return release(graph);
}
