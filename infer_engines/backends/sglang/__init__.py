"""SGLang. It is imported only in processes of its own."""
