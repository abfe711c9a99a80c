// Without `validatorUrl: null`, Swagger UI would send the document's address to swagger.io.
SwaggerUIBundle({ url: "api-doc/openapi.json", dom_id: "#api", deepLinking: true, validatorUrl: null });
