/* A float32 graph of Conv, Gemm, Relu, Add and Reshape: read from protobuf, checked, computed. */
#include <stdlib.h>
#include <string.h>

#include "abi.h"

typedef struct {
  char *name;
  int type, rank, is_port, owned; /* rank -1: not known */
  int64_t dims[8];
  float *data;
} Value;
typedef struct {
  char op[32];
  Value *in[3], *out;
  int64_t strides[2], dilations[2], pads[4], group, trans_a, trans_b;
  float alpha, beta;
} Node;
typedef struct {
  Value values[1024];
  Node nodes[512];
  int value_count, node_count;
} Graph;

typedef struct { const uint8_t *at, *end; } Span;
typedef struct { int number; uint64_t integer; Span span; } Field;

static uint64_t varint(Span *s) {
  uint64_t value = 0;
  for (int shift = 0; s->at < s->end; shift += 7) {
    value |= (uint64_t)(*s->at & 127) << shift;
    if (*s->at++ < 128) break;
  }
  return value;
}

static int next(Span *s, Field *f) {
  if (s->at >= s->end) return 0;
  uint64_t key = varint(s), kind = key & 7;
  f->number = key >> 3;
  f->integer = kind == 0 || kind == 2 ? varint(s) : 0;
  f->span.at = s->at;
  f->span.end = s->at += kind == 2 ? f->integer : kind == 5 ? 4 : kind == 1 ? 8 : 0;
  return 1;
}

#define EACH(f, source) for (Span f##_rest = (source); next(&f##_rest, &f);)

static Field field(Span s, int number) {
  Field f;
  EACH(f, s) if (f.number == number) return f;
  return (Field){0};
}

static int is(Span s, const char *text) {
  return (size_t)(s.end - s.at) == strlen(text) && (!*text || !memcmp(s.at, text, strlen(text)));
}

static Value *named(Graph *g, Span name) {
  for (int i = 0; i < g->value_count; i++)
    if (is(name, g->values[i].name)) return &g->values[i];
  g->values[g->value_count] = (Value){strndup((const char *)name.at, name.end - name.at), .rank = -1};
  return &g->values[g->value_count++];
}

static int64_t count(const Value *v) {
  int64_t n = 1;
  for (int i = 0; i < v->rank; i++) n *= v->dims[i];
  return n;
}

static onnxStatus read_node(Graph *g, Span s) {
  Node *n = &g->nodes[g->node_count++];
  *n = (Node){.strides = {1, 1}, .dilations = {1, 1}, .group = 1, .alpha = 1, .beta = 1};
  const char *ops[] = {"Conv", "Gemm", "Relu", "Add", "Reshape"};
  for (int i = 0; i < 5; i++)
    if (is(field(s, 4).span, ops[i])) strcpy(n->op, ops[i]);
  if (!*n->op) return ONNXIFI_STATUS_UNSUPPORTED_OPERATOR;
  Field f, item;
  int inputs = 0;
  EACH(f, s) {
    if (f.number == 1 && f.integer) n->in[inputs++] = named(g, f.span);
    if (f.number == 2) n->out = named(g, f.span);
    if (f.number != 5) continue;
    Span key = field(f.span, 1).span;
    int64_t *list = is(key, "strides") ? n->strides : is(key, "dilations") ? n->dilations
                  : is(key, "pads") ? n->pads : NULL;
    int length = 0;
    if (list) {
      EACH(item, f.span) if (item.number == 8 && length < (list == n->pads ? 4 : 2)) list[length++] = item.integer;
    } else if (is(key, "group")) n->group = field(f.span, 3).integer;
    else if (is(key, "transA")) n->trans_a = field(f.span, 3).integer;
    else if (is(key, "transB")) n->trans_b = field(f.span, 3).integer;
    else if (is(key, "alpha")) memcpy(&n->alpha, field(f.span, 2).span.at, 4);
    else if (is(key, "beta")) memcpy(&n->beta, field(f.span, 2).span.at, 4);
    else if (!is(key, "kernel_shape") && !(is(key, "auto_pad") && is(field(f.span, 4).span, "NOTSET")))
      return ONNXIFI_STATUS_UNSUPPORTED_ATTRIBUTE;
  }
  return ONNXIFI_STATUS_SUCCESS;
}

static onnxStatus read_port(Graph *g, Span s) {
  Value *v = named(g, field(s, 1).span);
  Span tensor = field(field(s, 2).span, 1).span;
  Field shape = field(tensor, 2), dim;
  v->type = field(tensor, 1).integer, v->is_port = 1, v->rank = 0;
  if (!shape.number) return ONNXIFI_STATUS_UNSUPPORTED_SHAPE;
  EACH(dim, shape.span) {
    if (v->rank == 8 || !field(dim.span, 1).number) return ONNXIFI_STATUS_UNSUPPORTED_SHAPE;
    v->dims[v->rank++] = field(dim.span, 1).integer;
  }
  return ONNXIFI_STATUS_SUCCESS;
}

static onnxStatus infer(Node *n) {
  Value *x = n->in[0], *w = n->in[1], y = *x;
  int reshapes = !strcmp(n->op, "Reshape");
  for (int i = 0; i < 3; i++)
    if (n->in[i] && n->in[i]->type != (reshapes && i ? ONNXIFI_DATATYPE_INT64 : ONNXIFI_DATATYPE_FLOAT32))
      return ONNXIFI_STATUS_UNSUPPORTED_DATATYPE;
  if (reshapes) { /* it takes the shape that is declared for its result */
    y = *n->out;
    if (y.rank < 0) return ONNXIFI_STATUS_UNSUPPORTED_SHAPE;
    if (count(&y) != count(x)) return ONNXIFI_STATUS_MISMATCHING_SHAPE;
  } else if (!strcmp(n->op, "Add")) {
    if (x->rank != w->rank || memcmp(x->dims, w->dims, 8 * x->rank)) return ONNXIFI_STATUS_UNSUPPORTED_SHAPE;
  } else if (!strcmp(n->op, "Gemm")) {
    y.dims[0] = x->dims[n->trans_a], y.dims[1] = w->dims[!n->trans_b];
  } else if (!strcmp(n->op, "Conv")) {
    if (x->rank != 4) return ONNXIFI_STATUS_UNSUPPORTED_SHAPE;
    y.dims[1] = w->dims[0];
    for (int i = 0; i < 2; i++) {
      int64_t reach = n->dilations[i] * (w->dims[2 + i] - 1) + 1;
      y.dims[2 + i] = (x->dims[2 + i] + n->pads[i] + n->pads[2 + i] - reach) / n->strides[i] + 1;
    }
  }
  if (n->out->rank >= 0 && (n->out->rank != y.rank || memcmp(n->out->dims, y.dims, 8 * y.rank)))
    return ONNXIFI_STATUS_MISMATCHING_SHAPE;
  n->out->type = x->type, n->out->rank = y.rank;
  memcpy(n->out->dims, y.dims, sizeof y.dims);
  return ONNXIFI_STATUS_SUCCESS;
}

static onnxStatus read_model(Graph *g, const void *data, size_t size) {
  Span model = {data, (const uint8_t *)data + size};
  if (field(model, 1).integer > 9 || field(field(model, 8).span, 2).integer > 20)
    return ONNXIFI_STATUS_UNSUPPORTED_VERSION;
  Field f;
  onnxStatus status = ONNXIFI_STATUS_SUCCESS;
  EACH(f, field(model, 7).span) {
    if (f.number == 5 || g->value_count > 1000 || g->node_count > 500) return ONNXIFI_STATUS_INVALID_MODEL;
    if (f.number == 1) status = read_node(g, f.span);
    if (f.number == 11 || f.number == 12) status = read_port(g, f.span);
    if (status) return status;
  }
  for (int i = 0; i < g->node_count && !status; i++) status = infer(&g->nodes[i]);
  return status;
}

static void conv(const Node *n) {
  const int64_t *x = n->in[0]->dims, *w = n->in[1]->dims, *y = n->out->dims, step = n->strides[1];
  for (int64_t plane = 0; plane < y[0] * y[1]; plane++) {
    int64_t image = plane / y[1], channel = plane % y[1], first = channel / (y[1] / n->group) * w[1];
    float *out = n->out->data + plane * y[2] * y[3];
    const float *weight = n->in[1]->data + channel * w[1] * w[2] * w[3];
    for (int64_t i = 0; i < y[2] * y[3]; i++) out[i] = n->in[2] ? n->in[2]->data[channel] : 0;
    for (int64_t c = 0; c < w[1]; c++)
      for (int64_t tap = 0; tap < w[2] * w[3]; tap++) {
        float factor = *weight++;
        int64_t down = tap / w[3] * n->dilations[0] - n->pads[0], right = tap % w[3] * n->dilations[1] - n->pads[1];
        int64_t start = 0, stop = y[3];
        while (start * step + right < 0) start++;
        while ((stop - 1) * step + right >= x[3]) stop--;
        for (int64_t row = 0; row < y[2]; row++) {
          int64_t source = row * n->strides[0] + down;
          if (source < 0 || source >= x[2]) continue;
          const float *line = n->in[0]->data + ((image * x[1] + first + c) * x[2] + source) * x[3];
          for (int64_t i = start; i < stop; i++) out[row * y[3] + i] += factor * line[i * step + right];
        }
      }
  }
}

static void gemm(const Node *n) {
  const Value *a = n->in[0], *b = n->in[1], *c = n->in[2];
  int64_t rows = n->out->dims[0], columns = n->out->dims[1], depth = a->dims[!n->trans_a];
  int64_t c_columns = c && c->rank ? c->dims[c->rank - 1] : 1, c_rows = c && c->rank == 2 ? c->dims[0] : 1;
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0; j < columns; j++) {
      double sum = 0;
      for (int64_t k = 0; k < depth; k++)
        sum += a->data[n->trans_a ? k * rows + i : i * depth + k] * b->data[n->trans_b ? j * depth + k : k * columns + j];
      n->out->data[i * columns + j] = n->alpha * sum + (c ? n->beta * c->data[i % c_rows * c_columns + j % c_columns] : 0);
    }
}

static void compute(const Node *n) {
  const float *x = n->in[0]->data;
  float *y = n->out->data;
  int64_t size = count(n->out);
  if (!strcmp(n->op, "Conv")) conv(n);
  else if (!strcmp(n->op, "Gemm")) gemm(n);
  else if (!strcmp(n->op, "Add")) for (int64_t i = 0; i < size; i++) y[i] = x[i] + n->in[1]->data[i];
  else if (!strcmp(n->op, "Relu")) for (int64_t i = 0; i < size; i++) y[i] = x[i] < 0 ? 0 : x[i];
  else memcpy(y, x, 4 * size);
}

static void free_graph(Graph *g) {
  for (int i = 0; i < g->value_count; i++) {
    free(g->values[i].name);
    if (g->values[i].owned) free(g->values[i].data);
  }
  free(g);
}
