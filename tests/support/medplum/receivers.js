// An MLLP receiver and a validating FHIR R4 server, both Medplum's, on the loopback interface.
// Usage: node receivers.js CERTIFICATE KEY. It prints its ports as JSON, and exits when standard input closes.
import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import net from "node:net";
import { json, text } from "node:stream/consumers";
import tls from "node:tls";
import {
  getStatus,
  Hl7Message,
  indexSearchParameterBundle,
  indexStructureDefinitionBundle,
  normalizeOperationOutcome,
  validateResource,
} from "@medplum/core";
import { readJson } from "@medplum/definitions";
import { FhirRouter, makeSimpleRequest, MemoryRepository } from "@medplum/fhir-router";
import { Hl7Connection } from "@medplum/hl7";

indexStructureDefinitionBundle(readJson("fhir/r4/profiles-types.json"));
indexStructureDefinitionBundle(readJson("fhir/r4/profiles-resources.json"));
indexSearchParameterBundle(readJson("fhir/r4/search-parameters.json"));

const router = new FhirRouter();
let repository;
// Each array of `faults` is consumed, one element for each message or report.
let state;

function resetState() {
  repository = new MemoryRepository();
  state = { faults: { hl7: [], fhir: [] }, hl7: [], fhir: [] };
}

// Faults: "close" and "silent" store the message without acknowledging it. Any other is a list of response segments.
function handleMllpConnection(socket) {
  const connection = new Hl7Connection(socket);
  connection.addEventListener("error", () => socket.destroy());
  connection.addEventListener("message", ({ message }) => {
    const fault = state.faults.hl7.shift();
    const acknowledgement = message.buildAck();
    if (Array.isArray(fault)) {
      const header = acknowledgement.getSegment("MSH").toString();
      connection.send(Hl7Message.parse([header, ...fault].join("\r")));
      return;
    }
    state.hl7.push(message.toString());
    if (fault === "close") socket.destroy();
    if (!fault) connection.send(acknowledgement);
  });
}

// Faults: "close" and "silent" store the report without answering. A number is an HTTP status.
async function handleFhirRequest(request, response) {
  const isReport = request.method === "PUT";
  const fault = isReport ? state.faults.fhir.shift() : undefined;
  const content = await text(request);
  if (typeof fault === "number") return response.writeHead(fault).end();
  let outcome, resource;
  try {
    const isForm = request.headers["content-type"] === "application/x-www-form-urlencoded";
    const body = isForm ? Object.fromEntries(new URLSearchParams(content)) : JSON.parse(content || "null");
    if (body?.resourceType) for (const item of [body, ...(body.contained ?? [])]) validateResource(item);
    const path = request.url.replace("/fhir/", "");
    [outcome, resource] = await router.handleRequest(makeSimpleRequest(request.method, path, body), repository);
  } catch (error) {
    outcome = normalizeOperationOutcome(error);
    console.error(JSON.stringify(outcome));
  }
  if (isReport && resource) state.fhir.push({ url: request.url, authorization: request.headers.authorization, resource });
  if (fault === "close") return request.socket.destroy();
  if (fault === "silent") return;
  response.writeHead(getStatus(outcome), { "Content-Type": "application/fhir+json" });
  response.end(JSON.stringify(resource ?? outcome));
}

async function handleControlRequest(request, response) {
  if (request.method === "DELETE") resetState();
  if (request.method === "PUT") Object.assign(state.faults, await json(request));
  response.end(JSON.stringify(state));
}

resetState();
const tlsOptions = { cert: readFileSync(process.argv[2]), key: readFileSync(process.argv[3]) };
const servers = {
  control: http.createServer(handleControlRequest),
  hl7: net.createServer(handleMllpConnection),
  hl7_tls: tls.createServer(tlsOptions, handleMllpConnection),
  fhir: http.createServer(handleFhirRequest),
  fhir_tls: https.createServer(tlsOptions, handleFhirRequest),
};
const ports = {};
for (const [name, server] of Object.entries(servers)) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  ports[name] = server.address().port;
}
console.log(JSON.stringify(ports));
process.stdin.resume().on("end", () => process.exit());
