"""Step-Audio 2, a chat model whose speech tokens a flow turns into the voice of any reference audio."""
