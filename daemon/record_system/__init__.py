"""Delivery of study reports to the record system, as HL7 v2 messages and FHIR resources."""
