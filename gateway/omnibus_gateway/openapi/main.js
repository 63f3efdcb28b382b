// Starts Swagger UI, and shows a reply that is audio or an image.

// Browsers cannot play these, which have no header.
const BARE_AUDIO = { "audio/pcm": "pcm", "audio/basic": "mulaw", "audio/pcma": "alaw" };

// Swagger UI's own player asks for the route again with a GET, which fails.
function showMedia(ResponseBody, { React }) {
  const element = React.createElement;

  function Media({ content, type }) {
    const [url, setUrl] = React.useState();
    React.useEffect(() => {
      const created = URL.createObjectURL(content);
      setUrl(created);
      return () => URL.revokeObjectURL(created);
    }, [content]);
    const bare = BARE_AUDIO[type];
    return element(
      "div",
      { className: "media-reply" },
      type.startsWith("image/") && element("img", { src: url, alt: "The generated image" }),
      type.startsWith("audio/") && !bare && element("audio", { src: url, controls: true }),
      element("a", { href: url, download: bare ? `reply.${bare}` : "reply" }, "Save"),
    );
  }

  return (props) => {
    const type = String(props.contentType).split(";")[0];
    return props.content instanceof Blob && /^(audio|image)\//.test(type)
      ? element(Media, { content: props.content, type })
      : element(ResponseBody, props);
  };
}

SwaggerUIBundle({
  url: "/docs/openapi.json",
  dom_id: "#reference",
  plugins: [{ wrapComponents: { responseBody: showMedia } }],
  deepLinking: true,
  tryItOutEnabled: true,
  displayRequestDuration: true,
  defaultModelsExpandDepth: 0,
  syntaxHighlight: false, // It freezes the page on a reply that holds a file in base64.
  validatorUrl: null,
});
